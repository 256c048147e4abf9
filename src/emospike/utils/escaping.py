"""Make file names and labels safe to display."""


def escape_control_characters(text: object) -> str:
    """Return `text` with each character that a terminal or TeX would interpret written as its Python escape."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in str(text))
