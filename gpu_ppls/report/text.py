"""Users' names as the page displays them."""


def shorten_text(text: str, max_length: int) -> str:
    """Cut from the middle, because names often differ only at their ends."""
    if len(text) <= max_length:
        return text
    return f"{text[: max_length // 2]}…{text[len(text) - (max_length - 1) // 2 :]}"


def replace_unprintable(text: str) -> str:
    """Control characters reorder the page's text, and lone surrogates cannot be encoded."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else " " if c.isspace() else "\ufffd" for c in text)
