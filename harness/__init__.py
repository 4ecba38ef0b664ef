"""What the tests and the benchmarks both drive: a browser, made-up runs, and jobs to kill."""
