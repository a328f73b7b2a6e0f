"""From measurements to verdicts, tables, the chart and the docs."""
