"""Making one model of the parts that ranks and stages saved."""
