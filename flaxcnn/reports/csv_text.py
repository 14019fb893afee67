"""Text for CSV cells."""

import unicodedata


def safe_cell(text: str) -> str:
    """`text`, with an apostrophe in front if a spreadsheet would run it as a formula."""
    # Some spreadsheets trim blanks first, and read full-width signs as their ASCII forms.
    start = unicodedata.normalize("NFKC", text).lstrip()
    is_formula = start.startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r", "\n"))
    return f"'{text}" if is_formula else text
