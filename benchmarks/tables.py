"""Refreshes the generated tables in docs/:  python -m benchmarks.tables"""

from sketches.tables import DOCS, refreshed

if __name__ == "__main__":
    for page in DOCS.glob("*.md"):
        page.write_text(refreshed(page.read_text("utf-8")), "utf-8")
