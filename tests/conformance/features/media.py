"""Content that is not text."""

from tests.conformance.features.row import feature

PIXEL = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+k"
    "cQAAAABJRU5ErkJggg=="
)


@feature
def images(subject):
    """Images as `data:` URLs"""
    assert subject.chat([{"type": "image_url", "image_url": {"url": PIXEL}}]).choices


@feature
def image_urls(subject):
    """Images by URL"""
    url = f"{subject.server.url}/picture.png"
    assert subject.chat([{"type": "image_url", "image_url": {"url": url}}]).choices
