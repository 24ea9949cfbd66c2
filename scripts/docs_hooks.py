"""MkDocs hooks: the README as the first page, links into the repository, and the reference."""

import os
import re
from pathlib import Path

import reference
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parent.parent
README = ROOT / "README.md"
LINK = re.compile(r"\[([^\]]*)\]\((?!\w+:)([^)#\s]+)(#[^)]*)?\)")
MARKER = re.compile(r"<!-- make docs: (\w+) ?(\S*) -->")


def _place_in_site(target, config):
    """Source files get `.txt`, so that a browser shows them."""
    if target == README:
        return "index.md"
    if target.is_relative_to(config.docs_dir):
        return target.relative_to(config.docs_dir).as_posix()
    return f"repository/{target.relative_to(ROOT).as_posix()}.txt"


def _folder_of(file):
    return ROOT if file.src_uri == "index.md" else Path(file.abs_src_path).parent


def on_files(files, config):
    files.append(File.generated(config, "index.md", abs_src_path=str(README)))
    for page in files.documentation_pages():
        for _, link, _ in LINK.findall(page.content_string):
            target = (_folder_of(page) / link).resolve()
            if target.is_file() and (place := _place_in_site(target, config)) not in files.src_uris:
                files.append(File.generated(config, place, abs_src_path=str(target)))
    return files


def on_page_markdown(markdown, page, config, files):
    def relinked(match):
        text, link, anchor = match.groups("")
        target = (_folder_of(page.file) / link).resolve()
        if target.is_dir():
            return text  # the site has no page for a folder
        if not target.is_file():
            return match[0]  # MkDocs reports it
        place = os.path.relpath(_place_in_site(target, config), Path(page.file.src_uri).parent)
        return f"[{text}]({Path(place).as_posix()}{anchor})"

    def generated(match):
        return getattr(reference, match[1])(*match[2].split())

    return MARKER.sub(generated, LINK.sub(relinked, markdown))


def on_post_build(config):
    pages = "".join(
        page.read_text("utf-8") for page in Path(config.site_dir).glob("reference/*.html")
    )
    if missing := reference.missing_from(pages):
        raise PluginError(f"The reference lacks: {', '.join(missing)}")
