"""What the dashboard asks for. Each module here is served as `/api/NAME`.

It defines `document(recording, selection, parameters)`. If it also defines
`exported(recording, selection)`, which lists sets of parameters, the HTML export holds the answers.
"""
