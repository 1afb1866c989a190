"""Finding the answer in what chat and reasoning models write."""

import pytest

from jaxinterp.eval import grade

FOUND = [
    ("<think>Perhaps the answer is 14. No.</think> She pays 16 dollars.", "16"),
    ("Perhaps \\boxed{14}. No.\n</think>\n\nShe pays 16 dollars.", "16"),
    ("[THINK]3 or 4[/THINK]16", "16"),
    ("<|channel|>analysis<|message|>14?<|end|><|channel|>final<|message|>16", "16"),
    ("<think>" + "1 + 1 = 2. " * 20_000 + "</think>16", "16"),
    ("<reasoning>2 * 8</reasoning>\n<answer>\n16\n</answer>", "16"),
    ("12 + 34 = 46.", "46"),
    (" 12 + 34 = 46.", "46"),
    ("12 + 34 = 46", "46"),
    ("12+34=46<|im_end|>", "46"),
    ("12 plus 34 equals 46.", "46"),
    ("12 + 34 is 46!", "46"),
    ("12 x 3 = 36", "36"),
    ("Sure! The sum of 12 and 34 is **46**.", "46"),
    ("Adding 12 to 34 gives 46.", "46"),
    ("Subtracting 12 from 34, we get 22.", "22"),
    ("The result of \\(12 + 34\\) is \\(46\\).", "46"),
    ("15% of 80 is 12.", "12"),
    ("What is 12 + 34? It is 46.", "46"),
    ("It is 46. Would you like 2 more examples?", "46"),
    ("The answer to 12 + 34 is 46.", "46"),
    ("Answer: The sum of 12 and 34 is 46.", "46"),
    ("The answer is 46 (12 + 34).", "46"),
    ("The answer is 12 + 34 = 46.", "46"),
    ("The answer is 5 * 3 * 2.", "2*3*5"),
    ("The answer is 46, since 12 + 34 = 46.", "46"),
    ("The answer is 46, not 45.", "46"),
    ("It is 46, not 45.", "46"),
    ("It is 46 (I checked 2 times).", "46"),
    ("The answer is 46 - a nice number.", "46"),
    ("The answer is 3 apples + 4 apples = 7 apples.", "7"),
    ("Total cost = 6*60 = $360", "360"),
    ("So it cost 6*60=360", "360"),
    ("Step 1: 12 + 34 = 46.", "46"),
    ("### Final Answer\n\n$$\n\\frac{3}{4}\n$$", "0.75"),
    ("**Final Answer:** The final answer is $46$. I hope it is correct.", "46"),
    ("Put the result in \\boxed{answer}. So \\boxed{46}.", "46"),
    ("The answer is 1/2, or 0.5.", "0.5"),
    ("The answer is 120 minutes, or 2 hours.", "120"),
    ("The answer is negative 5.", "-5"),
    ("The answer is seven.", "7"),
    ("The answer is 12 500.", "12500"),
    ("The answer is 4 trillion.", "4e12"),
    ("The answer is 2 and a half.", "2.5"),
    ("The answer is $5!$.", "120"),
    ("The answer is $\\log_2 8$.", "3"),
    ("She makes $18 a day.", "18"),
    ("It is a 5-year-old tree.", "5"),
    ("He runs at 5 m/s.", "5"),
    ("It is 20°C.", "20"),
    ("She needs at least 5 buses.", "5"),
    ('{"answer": "46", "confidence": 0.9}', "46"),
    ("\\boxed 5", "5"),
    ("\\boxed{5^{\\text{th}}}", "5"),
    ("\\boxed{P(\\text{red}) = 1/2}", "1/2"),
    ("\\boxed{f'(x) = 2x}", "2x"),
    ("\\boxed{\\overline{AB} = 5}", "5"),
    ("I think it's B.", "B"),
    ("<p>46</p>", "46"),
    ("The sum of 12 and 34 is:\n\n46", "46"),
    ("2x + 3 = 13, so x = 5.", "5"),
    (" - 2\nThat is all.", "-2"),
    ("| Total | 46 |", "46"),
    ("The point is (3, 4).", "(3,4)"),
    ("The roots are 1 and 2.", "2, 1"),
    ("So $x = \\boxed{1}$ or $x = \\boxed{2}$.", "1, 2"),
    ("Thus $x = 1$ or $x = 2$.", "1, 2"),
    ("The line is $y = 2 - x$.", "x+y=2"),
    ("So the solution is x > 3.", "x>3"),
    ("Thus it is\n\\[\\begin{pmatrix}\n1 \\\\\n2\n\\end{pmatrix}.\\]", "(1, 2)"),
    ("The correct answer is (B) 12.", "B"),
    ("The answer is B because A is too small.", "B"),
    ("A prime has 2 factors. So the correct option is **B**.", "(B)"),
    ("B. 12 apples", "B"),
    ("(A) is odd.\n(B) is even.\n(C) is odd.\nAnswer: B", "B"),
    ("The function is even.", "\\text{even}"),
    ("Evelyn has the greatest speed.", "\\text{Evelyn}"),
    ("The answer is an ellipse, since both signs agree.", "ellipse"),
    ("Yes, 7 is prime. It has 2 factors.", "yes"),
    (" Paris.", "Paris"),
    ("\\[\\boxed{2}\\]\nand\n\\[\\boxed{3}\\]", "2,3"),
    ("$$\\boxed{2},$$\n$$\\boxed{3}$$", "2,3"),
    ("- $\\boxed{2}$\n- $\\boxed{3}$", "2,3"),
    ("\\boxed{\\boxed{2}}", "2"),
    ("The answer is\n$$2$$\n\nor\n\n$$3$$", "2,3"),
    ("To check that the answer is correct, plug in 4. We get x = 7.", "7"),
    ("So the answer is found by adding 3 and 4. We get 7.", "7"),
    ("The answer is found to be 7. It took 2 steps.", "7"),
    ("First I got \\boxed{12}. Wait, that is wrong. The final answer is 15.", "15"),
    ("I got \\boxed{12}, but that's not right. It is 15.", "15"),
    ("\\boxed{12}\n\nActually, the answer is 15.", "15"),
    ("The answer is 5. Wait, no: it is 6.", "6"),
    ("It is 4, no wait, 5. Sorry, I made a mistake. It is 6.", "6"),
    ("The answer is B. Wait, no. It is C.", "C"),
    ("The answer is 5. Wait, no, that is right.", "5"),
    ("The answer is 5. Wait, let me check: 2 * 5 = 10.", "5"),
    ("False. That is incorrect.", "false"),
    ("Therefore, Tom has **18** apples left after 3 days.", "18"),
    ("In 3 days he earns **$18 in all**, from 2 jobs.", "18"),
    ("Adding **12** to 34 gives 46.", "46"),
    ("Answer:\n- 3", "3"),
    ("Answer:\n- -3", "-3"),
    ("Answer:\n-3", "-3"),
    ("Answer: - 3", "-3"),
    ("Answer:\n$$\n- 3\n$$", "-3"),
    ("Answer:\n\\[ - 3 \\]", "-3"),
    ("Answer:\n- 2\n- 3", "2,3"),
    ("The sum is:\n- 3", "3"),
    ("<|channel>thought\nIt is \\boxed{3}<channel|>It is 5.", "5"),
    ("<reason>It is \\boxed{3}</reason> It is 5.", "5"),
    ("<|START_THINKING|>\\boxed{3}<|END_THINKING|><|START_RESPONSE|>5<|END_RESPONSE|>", "5"),
    ("<math>5</math>", "5"),
    ("5<end_of_turn>\n<eos>", "5"),
    ("The base is \\boxed{40}. Add 2. Final Answer: The final answer is $42$.", "42"),
    ("The base is \\boxed{40}.\n#### 42", "42"),
    ("<answer>The count is 5.</answer>\nI used 3 steps.", "5"),
    ("[ANSWER]5[/ANSWER] in 3 steps", "5"),
    ('{"confidence": 0.9, "final_answer": 5, "steps": 3}', "5"),
    ("Result: 5\nConfidence: 90%", "5"),
    ("Add 2 and 3.\nAnswer: Tom has 5 apples.\nI used 3 steps.", "5"),
    ("3 + \\boxed{\\phantom{0}} = 12. So it is \\boxed{9}.", "9"),
    ("3 + \\boxed{?} = 12. So it is \\boxed{9}.", "9"),
    ("3 + \\boxed{\\square} = 12. So it is \\boxed{9}.", "9"),
    ("The fence is 12m long.", "12"),
    ("The area is 12m².", "12"),
    ("Add 3cups of flour.", "3"),
    ("It is 2m + 3.", "2m+3"),
    ("The tank holds 5 logs.", "5"),
    ("The number who do not play is 12.", "12"),
    ("I'm sorry, but the answer is 19.", "19"),
    ("No, that is wrong.", "no"),
    *[(f" {word}", word) for word in ("sink", "tank", "and", "St. John's", "U.S.A.", "maybe")],
]
FRAGMENTS = [
    ("The answer is (3, 4).", ["3", "4"]),
    ("The answer is $x > 3$.", ["3"]),
    ("The answer is > 3.", ["3"]),
    ("The answer is 12 500.", ["12", "500"]),
    ("The answer is 4 trillion.", ["4"]),
    ("4 trillion", ["4"]),
    ("The answer is $\\log_2 8$.", ["8", "2"]),
    ("$\\log_2 8$", ["8", "2"]),
    ("The answer is 6xy.", ["6"]),
    ("The answer is $6 x$.", ["6"]),
    ("The answer is $2 (x + 1)$.", ["2", "1"]),
    ("The answer is $3 + \\alpha$.", ["3"]),
    ("The answer is $3\\Omega$.", ["3"]),
    ("The answer is 3 +", ["3"]),
    ("The answer is 3 + 4i.", ["3", "4"]),
    ("The answer is 5 squared.", ["5"]),
    ("The answer is 5 factorial.", ["5"]),
    ("The answer is 2 thirds.", ["2"]),
    ("The answer is 2 times pi.", ["2"]),
    ("The answer is the square root of 2.", ["2"]),
    ("The answer is the cube root of 2.", ["2"]),
    ("The answer is negative 5.", ["5"]),
    ("The answer is 3 out of 4.", ["3", "4"]),
    ("The answer is 3 to 4.", ["3", "4"]),
    ("The answer is between 3 and 4.", ["3", "4"]),
    ("The answer is less than 3.", ["3"]),
    ("The answer is 3 or more.", ["3"]),
    ("The answer is either 3 or 4.", ["3", "4"]),
    ("The answer is 3, or maybe 4.", ["3", "4"]),
    ("The answer is not 3.", ["3"]),
    ("The answer is 3, 4, and 5.", ["3", "5"]),
    ("The answer is 2 hours and 30 minutes.", ["2", "30"]),
    ("It takes 2 hours 30 minutes.", ["2", "30"]),
    ("The answer is $3 \\pmod{5}$.", ["3", "5"]),
    ("The answer is $\\sum_{k=1}^{5} k$.", ["1", "5"]),
    ("The answer is $f(3)$.", ["3"]),
    ("The answer is $\\gcd(4, 6)$.", ["4", "6"]),
    ("The answer is |-3|.", ["-3"]),
    ("The answer is 1.2.3", ["1.2", "3"]),
    ("The answer is 3:4.", ["3", "4"]),
    ("The answer is x plus 5.", ["5"]),
    ("The answer is 5 less than x.", ["5"]),
    ("The answer is plus or minus 3.", ["3"]),
    ("The answer is 3'500.", ["3", "500"]),
    ("The answer is log base 2 of 8.", ["2", "8"]),
    ("The answer is 3 (or 4).", ["3", "4"]),
    ("The answer is 3 if x > 0 and 4 otherwise.", ["3", "4"]),
    ("The answer is (3,", ["3"]),
    ("\\boxed{2 theta}", ["2"]),
    ("\\boxed{2 at}", ["2"]),
    ("\\boxed{x = 1, y = 1}", ["1"]),
    ("So x = 1 or x = 2.", ["1", "2"]),
    ("So x = 1 and x = 2.", ["1", "2"]),
    ("The roots are 1 and 2.", ["1", "2"]),
    ("So we get 3 + 4.", ["3", "4"]),
    ("So 3x + 4y = 5.", ["3", "5"]),
    ("\\boxed{1} or \\boxed{2}", ["1", "2"]),
    ("\\boxed{3 \\text{ or more}}", ["3"]),
    ("\\boxed{2 \\text{ hours } 30 \\text{ minutes}}", ["2", "30"]),
    ("<think>It must be \\boxed{16}, or", ["16"]),
    ("The answer is A or B.", ["A", "B"]),
    ("(A) 1\n(B) 2\n(C) 3", ["A", "C"]),
    ("A triangle has 3 sides.", ["A"]),
    ("The answer is not B.", ["B"]),
    ("The function is not even.", ["even"]),
    ("The answer is even or odd.", ["even", "odd"]),
    ("The answer is north-east.", ["north", "east"]),
    ("No idea.", ["no"]),
    ("$$\\boxed{2}$$\nor\n$$\\boxed{3}$$", ["2", "3"]),
    ("\\boxed{2} cm or \\boxed{3} cm", ["2", "3"]),
    ("$$x = 2$$\nor\n$$x = 3$$", ["2", "3"]),
    ("Answer:\n- 2\n- 3", ["2", "-2", "3"]),
    ("The roots are:\n- 2\n- 3", ["2", "-2", "3"]),
    ("The point is (**3**, 4), after 2 steps.", ["3"]),
    ("Let me check whether the answer is 4. It is not.", ["4"]),
    ("So \\boxed{12}. Wait, that is wrong.", ["12"]),
    ("The answer is 5. So \\boxed{5}. Wait, no: it is 6.", ["5"]),
]


# No answer, or two readings that differ. Each would pass for its number if it were read carelessly.
UNPARSEABLE = [
    ("Sorry, I cannot compute 12 + 7.", 19),
    ("20 is 12 + 7.", 19),
    ("What is 12 + 7?", 19),
    ("12 + 7", 19),
    ("The answer is 7 + 12", 19),
    ("Final answer: $9 \\times 8$ apples.", 72),
    ("6 x 7", 42),
    ("9(8)", 72),
    ("So x = 9 * 8.", 72),
    ("Compute 10^2.", 100),
    ("The wrong answer is 72.", 72),
    ("<|reasoning|>It is 3", 3),
    ("Consider 7 divided by 2.", 3.5),
    ("We must find $\\frac{84}{12}$.", 7),
    ("I need the square root of 144.", 12),
    ("3 apples + 4 apples", 7),
    ("See pages 10-12.", 12),
    ("I don't think the answer is 19.", 19),
    ("This cannot be determined from the 3 facts.", 3),
    ("19 is not the answer.", 19),
    ("It might be 19.", 19),
    ("It is 18. Or 19.", 19),
    ("It is more than 19.", 19),
    ("So x is greater than 3.", 3),
    ("Suppose x = 19.", 19),
    ("Maybe it is Paris.", "Paris"),
    ("I cannot choose B.", "B"),
    ("Let me check whether the answer is 4. It is not. We get x = 7.", 4),
    ("So x = 4. To check that the answer is 4, note that 2 * 4 = 8.", 8),
    ("The answer is 5. Some add the fee. That is wrong.", 5),
    ("So \\boxed{5}. One might say 6, but that is wrong.", 5),
    ("The base is \\boxed{40}. Add 2. The answer is 42.", 40),
    ("Answer: The count is 5.\nI used 3 steps.", 3),
    ('{"value": 5, "steps": 3}', 3),
    ("<draft>The answer is 3.</draft> It is 5.", 3),
    ("<plan>It is 3", 3),
    ("The ticket costs 3,75 euros.", 75),
    ("The answer is 3,75.", 3),
    ("It is 1.234,56 €.", 56),
    ("It is 3\u066b75.", 75),
    ("\\boxed{5,5}", 5),
    ("\\boxed{3,75}", 3.75),
    ("It holds 12GB.", 12),
]


def short(value):
    return ascii(value)[:60]


@pytest.mark.parametrize(("text", "expected"), FOUND, ids=short)
def test_the_answer_is_found_with_either_pick(text, expected):
    for pick in ("first", "last"):
        assert grade(text, expected, pick).status == "correct", pick


@pytest.mark.parametrize(("text", "parts"), FRAGMENTS, ids=short)
def test_a_fragment_is_never_the_answer(text, parts):
    for part in parts:
        for pick in ("first", "last"):
            assert not grade(text, part, pick).correct, (part, pick)


@pytest.mark.parametrize(("text", "expected"), UNPARSEABLE, ids=short)
def test_a_reply_without_one_clear_answer_is_unparseable(text, expected):
    assert grade(text, expected).status == "unparseable"
    assert not grade(text, expected, "first").correct


@pytest.mark.parametrize("answer", ["7", "B", "east"])
def test_a_verdict_names_the_rule_that_found_its_answer(answer):
    forms = ["\\boxed{%s}", "The answer is %s.", "<answer>%s</answer>", "It is %s."]
    rules = [grade(form % answer, answer).rule for form in forms]
    assert rules == ["box", "marker", "marker", "unmarked"]


def test_a_mark_in_a_later_problem_does_not_beat_the_first_answer():
    assert grade(" 46\nQ: And 1 + 1?\nA: \\boxed{2}", 46, "first").correct
    assert not grade(" ...\nQ: And 1 + 1?\nA: 2", 2, "first").correct


def test_the_first_answer_of_a_model_that_goes_on():
    text = "The answer is 7 apples, from 3 trees.\nQ: And 4 + 5?\nThe answer is 9."
    assert grade(text, 7, "first").correct and grade(text, 9).correct
    assert grade(" Paris. The capital of Peru is Lima.", "Paris", "first").correct


def test_a_correction_after_further_work_needs_the_answer_marked_again():
    text = "So \\boxed{12}. Check: 2 * 12 = 25. Wait, no, 2 * 12 = 24."
    assert grade(text, 12).status == grade(text, 24).status == "unparseable"
    assert grade(f"{text} The answer is 15.", 15).correct


def test_a_correction_in_a_later_problem_leaves_the_first_answer():
    text = "The answer is 7.\nQ: And 4 + 5?\nThe answer is 8. Wait, no: it is 9."
    assert grade(text, 7, "first").correct and grade(text, 9).correct


@pytest.mark.parametrize(
    "text",
    ["**Day 3:** 18 apples", "After **3** days he has 18.", "Eat **3**. Of those 3, keep 18."],
)
def test_bold_that_is_a_label_or_in_another_sentence_is_not_the_answer(text):
    assert grade(text, 18).correct
