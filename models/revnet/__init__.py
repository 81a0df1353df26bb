"""The reversible residual network (Gomez, Ren, Urtasun and Grosse, 2017)."""
