"""Reading what people save, and writing results without damaging earlier ones."""
