"""Showing text that others wrote."""


def printable(text: str, keep: str = "") -> str:
    """The text with control and other invisible characters, except those in `keep`, written as escapes."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() or each in keep else ascii(each)[1:-1] for each in text)
