"""What the printer and the parser of `.tg` text agree on. `docs/text.md` has the grammar."""

VERSION = 1
PLAIN_NAME = r"[A-Za-z0-9_.-]++"
"""A name of this form needs no quotes."""
LARGEST_INLINE_CONSTANT = 64
"""The most elements of a constant that is written in place. Larger ones go to the `constants` section."""
DEFAULT_NAME = "main"
"""The name of the module and of its entry, unless the module's attributes say otherwise."""
CAPITALISED = r"[A-Z][A-Za-z0-9_]*+(?![.-])"
"""The name of a data type or of a constructor."""
KEYWORDS = ("fn", "if", "match", "true", "false", "inf", "nan")
"""An op of such a name is written in quotes."""
