"""Look up a canonical name by any of its spellings."""


def index_by_spelling(spellings: dict[str, str]) -> dict[str, str]:
    """Map each spelling to its canonical name. `spellings` maps each canonical name to its space-separated aliases."""
    return {spelling: name for name, aliases in spellings.items() for spelling in [name, *aliases.split()]}
