"""Write a benchmark's figures into the page that shows them."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def publish(page: str, marker: str, text: str) -> None:
    """Replace what stands between `<!-- marker -->` and `<!-- end of marker -->`."""
    path = DOCS / page
    between = re.compile(f"(?s)(?<=<!-- {marker} -->\n).*?(?=<!-- end of {marker} -->)")
    path.write_text(between.sub(lambda _: text, path.read_text("utf-8")), "utf-8")
