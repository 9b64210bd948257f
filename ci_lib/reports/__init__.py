"""Console, JUnit and HTML. Every report is a function of the journals."""
