"""What a web server's page for a folder links to."""

from html.parser import HTMLParser
from urllib.parse import unquote, urldefrag, urljoin


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.targets: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (target := dict(attrs).get("href")):
            self.targets.append(target)


def links_under(url: str, page: bytes) -> list[str]:
    """The URLs inside the folder. Those with a query are the page's own sortings."""
    links = _Links()
    links.feed(page.decode(errors="replace"))
    urls = (urldefrag(urljoin(url, target)).url for target in links.targets)
    inside = {unquote(url): url for url in urls if "?" not in url}
    return [link for name, link in inside.items() if name[:-1].startswith(unquote(url)[:-1] + "/")]
