"""One module per subcommand, each with a one-line docstring, `add_arguments(parser)` and `run(arguments)`.

The docstring is the command's help text. Slow imports go inside `run`, so that `--help` and argument errors import
neither torch nor MONAI.
"""
