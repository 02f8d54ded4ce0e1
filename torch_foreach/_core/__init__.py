"""What every layer stands on: the engine, its op table, graphs, programs and calls."""
