"""Finding a dictionary's folder and telling its format."""

import contextlib
import os
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from jaxinterp.errors import InputError
from jaxinterp.features import gemma_scope, saelens, sparsify
from jaxinterp.features.files import DictionaryFiles
from jaxinterp.loading.hub import Unavailable, fetch_files
from jaxinterp.loading.sources import local_folder
from jaxinterp.nn.attaching import Dictionary
from jaxinterp.nn.provenance import CENTRED_POINTS, Training

# By the file of weights. Each takes the folder, and its path as the user or the hub spells it.
_READERS = {
    saelens.WEIGHTS: saelens.read,
    sparsify.WEIGHTS: sparsify.read,
    **dict.fromkeys(gemma_scope.WEIGHTS, gemma_scope.read),
}
_NEVER_CENTRED = ("attn_in", "z", "mlp_in", "mlp_pre", "mlp_post")  # by TransformerLens
_CONFIGS = ("cfg.json", "config.json")


def load(
    name: str | os.PathLike[str],
    subfolder: str | None = None,
    *,
    revision: str | None = None,
    site: str | None = None,
    layer: int | None = None,
    writes: str | None = None,
    centre: bool | None = None,
    folded: bool | None = None,
    input_scale: float | None = None,
    any_model: bool = False,
) -> Dictionary:
    """Load a dictionary of SAELens, sparsify or Gemma Scope, from a folder or a hub id.

    Its `site`, its `layer` and what a transcoder `writes` come from its files or its path, unless
    they are given. So do the next two, and `Model.attach` asks for them if the files are silent.

    Args:
        centre: Whether it was trained on a stream with each token's mean taken out, as
            TransformerLens's default GPT-2 and Pythia have.
        folded: Whether TransformerLens had folded that model's norms and value biases.
        input_scale: The factor on its input in training (SAELens's `norm_scaling_factor`).
        any_model: Lets it be attached to another model than the one that its files name.
    """
    folder, path = _folder(name, subfolder, revision)
    contents = _READERS[_weights_in(folder, path)](folder, path)
    if contents.may_transcode and site is None:
        raise InputError(
            f"{path} may be an autoencoder or a transcoder: only its run's config.json, in the "
            "folder above, says which. Put that there, or give site=, and writes= for a transcoder."
        )
    training = _with_factors(contents, path, folded, input_scale)
    if any_model:
        training = replace(training, model="")
    if site is not None:
        training = replace(training, is_norm_hook_known=True)
    centre = contents.arguments.get("centre") if centre is None else centre
    if centre is None:
        centre = bool(training.centred) and (site or contents.site) in CENTRED_POINTS
    else:
        training = replace(training, centred=False)  # the config no longer has a say
    site = contents.site if site is None else site
    layer = contents.layer if layer is None else layer
    writes = contents.writes if writes is None else writes
    if site is None or (contents.transcodes and writes is None):
        said = f"names its place {contents.hook!r:.80}, which is no site here"
        more = ", writes=" if contents.transcodes else ""
        raise InputError(
            f"{path} {said if contents.hook else 'does not say which site it reads'}. Give site="
            f"{more} and layer=, as in site='resid_post', layer=6."
        )
    contents.arguments.update(centre=centre, training=training)
    try:
        dictionary = Dictionary(**contents.arguments, site=site, layer=layer, writes=writes)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if centre and dictionary.site in _NEVER_CENTRED:
        raise InputError(f"{path} reads {site!r}, which is never centred. Leave out centre=True.")
    return dictionary


def _with_factors(
    contents: DictionaryFiles, path: str, folded: bool | None, input_scale: float | None
) -> Training:
    """What the files say of its training, with the user's `folded` and `input_scale`."""
    if contents.lacks_scale and input_scale is None:
        raise InputError(
            f"{path} has normalize_activations = 'expected_average_only_in', a constant factor "
            "that its files do not hold. Give input_scale=, the root of d_in over the inputs' mean "
            "norm in training, or input_scale=1 if it is folded into the weights."
        )
    scale = 1 if input_scale is None else input_scale
    if not isinstance(scale, int | float | np.floating) or not 0 < scale < np.inf:
        raise InputError(f"input_scale={input_scale!r:.80} must be a number above 0.")
    training = replace(contents.training, input_scale=float(scale))
    if folded is None:
        return training
    return replace(training, folded_norms=folded, folded_value_biases=folded, is_folding_known=True)


def _folder(
    name: str | os.PathLike[str], subfolder: str | None, revision: str | None
) -> tuple[Path, str]:
    """Where its files are on this machine, and the path that may say what it reads."""
    if not isinstance(name, str | os.PathLike) or not str(name):
        raise InputError(f"A dictionary is named by a hub id or a folder, not by {name!r:.80}.")
    if not isinstance(subfolder, str | os.PathLike | None):
        raise InputError(f"subfolder={subfolder!r:.80} must be a path, such as 'layers.6'.")
    if os.path.isfile(name):
        raise InputError(f"{name} is a file. Give the folder that holds it.")
    inner = Path(subfolder or "")
    try:
        root = local_folder(name)
    except InputError:
        raise InputError(
            f"The folder {name} was not found. Check the path, or give a hub id and its subfolder "
            "as two arguments."
        ) from None
    if root is None:
        wanted = [(inner / file).as_posix() for file in (*_CONFIGS, *_READERS)]
        snapshot, path = fetch_files(str(name), revision, wanted), (name / inner).as_posix()
        if snapshot is None:
            raise _no_dictionary(path, [])
        if (snapshot / inner / sparsify.WEIGHTS).is_file():
            run_config = (sparsify.run_folder(inner) / "config.json").as_posix()
            with contextlib.suppress(Unavailable):  # `sparsify.read` knows when it is needed
                fetch_files(str(name), snapshot.name, [run_config])
        return snapshot / inner, path
    if revision is not None:
        raise InputError(f"{name} is a folder, which has no revisions. Leave out revision=.")
    return root / inner, Path(os.path.abspath(root / inner)).as_posix()


def _weights_in(folder: Path, path: str) -> str:
    found = [name for name in _READERS if (folder / name).is_file()]
    if len(found) > 1:
        raise InputError(f"{path} holds both {found[0]} and {found[1]}. Keep one in each folder.")
    if found:
        return found[0]
    patterns = ("*/" * depth + name for depth in (1, 2, 3) for name in _READERS)
    below = (file.parent for pattern in patterns for file in sorted(folder.glob(pattern)))
    raise _no_dictionary(path, [repr(f.relative_to(folder).as_posix()) for f in islice(below, 3)])


def _no_dictionary(path: str, examples: list[str]) -> InputError:
    return InputError(
        f"{path} holds no dictionary, which would be one of {', '.join(_READERS)}. Give the "
        f"subfolder that has one{', such as ' + ' or '.join(examples) if examples else ''}."
    )
