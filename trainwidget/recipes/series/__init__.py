"""Reading a series: its times, its gaps and its windows."""
