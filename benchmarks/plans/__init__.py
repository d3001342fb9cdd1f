"""XLA's plans for an H100, which need no card: estimated time, temporaries, launches and collectives."""
