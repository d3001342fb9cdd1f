"""Linear attention and the delta rule."""


def cases():
    return ()
