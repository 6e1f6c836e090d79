"""The torchmetrics classes, their registry, and the keys and values of metrics.json."""
