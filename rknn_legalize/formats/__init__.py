"""Reading and writing: models as any exporter wrote them, and samples."""
