"""Works out what each observation and each action is, from the rows and the model alone."""
