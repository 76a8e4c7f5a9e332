"""From a file, as any exporter wrote it, to a graph at opset 19 with static shapes."""
