"""The keys of a source file's parts. They are stored, and `--explain` shows them."""

FILE = "the file"
TOP = "the top level"  # all but the bodies of functions
EFFECTS = "what it does on import"
REGISTRATIONS = "a decorator"
DOCSTRINGS = ".__doc__"
EXAMPLES = "a docstring"  # as code that doctest runs
OWN = ":"  # before a key that a part mentions: only in the same file


def anywhere(name: str) -> str:
    return f".{name}"


def within(module: str, name: str) -> str:
    return f"{module}.{name}"


def imported(source: str, name: str) -> str:
    """What `from source import name` mentions."""
    return anywhere("__all__") if name == "*" else within(source.rpartition(".")[2], name)


def whole(name: str) -> str:
    """A class, with the signatures of all its methods."""
    return f"the class {name}"


def subclasses_of(name: str) -> str:
    return f"a subclass of {name or 'any class'}"


def top_of(module: str) -> str:
    """TOP, for code that looks through the module with computed names."""
    return f"the top level of {'.'.join(module.split('.')[-2:])}"


def import_of(word: str) -> str:
    """It is there if a name that the file imports has this word."""
    return f"the import of {word}"


def module(name: str) -> str:
    """A part of a folder: what an import of that name finds there."""
    return f"the module {name}"
