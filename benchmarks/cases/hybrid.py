"""The step of a hybrid model."""


def cases():
    return ()
