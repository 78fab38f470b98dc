"""MkDocs hooks that add the files outside docs/ to the site.

The pages link to each other by their paths in the repository, so that they can be read there too. The site
gets the README, the changelog and the contributors' guide as pages, and a page for each linked source file.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parent.parent
# Each file's path in the repository, and the name of its page.
TOP_PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md", "CONTRIBUTING.md": "contributing.md"}
# The path in a Markdown link, without its anchor. A URL has a colon, and does not match.
LINK = re.compile(r"(?<=\]\()[^):#\s]+(?=[)#])")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the top-level pages, and the source files that any page links to."""
    for path, name in TOP_PAGES.items():
        files.append(File.generated(config, name, content=(ROOT / path).read_text()))
    linked = set()
    for file in files.documentation_pages():
        linked.update(_repository_path(link, file.src_uri) for link in LINK.findall(file.content_string))
    for path in sorted(filter(_is_source_file, linked)):
        source = ROOT / path
        text = f"# {path}\n\n````{source.suffix.lstrip('.')}\n{source.read_text()}````\n"
        page = File.generated(config, _site_path(path), content=text, inclusion=InclusionLevel.NOT_IN_NAV)
        files.append(page)
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Point each link at its target's place in the site. MkDocs then reports those that lead nowhere."""
    name = page.file.src_uri
    if name.startswith("source/"):
        return markdown
    return LINK.sub(lambda link: _site_path(_repository_path(link[0], name)), markdown)


def _repository_path(link: str, page_name: str) -> str:
    folder = "" if page_name in TOP_PAGES.values() else "docs"
    return posixpath.normpath(posixpath.join(folder, link))


def _is_source_file(path: str) -> bool:
    return not path.startswith("docs/") and path not in TOP_PAGES and (ROOT / path).is_file()


def _site_path(path: str) -> str:
    if path in TOP_PAGES:
        return TOP_PAGES[path]
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return f"source/{path}.md"
