"""The command line: parse, call the API, render. Heavy imports wait until a command runs."""
