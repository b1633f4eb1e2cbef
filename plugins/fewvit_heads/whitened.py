from fewvit import Head
class Whitened(Head):
    "tmp"
