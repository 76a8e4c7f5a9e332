"""The templates of the generated files."""

import jinja2

from rknn_legalize import __version__
from rknn_legalize.csource import text


def rendered(template: str, **values: object) -> bytes:
    """A template must pass a model's own text through `comment`, or get it as a literal."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["comment"] = text.comment
    environment.filters["literal"] = text.string
    return (
        environment.get_template(f"{template}.jinja").render(version=__version__, **values).encode()
    )
