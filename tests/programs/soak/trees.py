"""Builds cyclic trees for ever, and prints the same checksum for each."""


class Node:
    def __init__(self, parent, depth, value):
        self.parent, self.label = parent, f"{value:>{value % 900}}"
        self.children = [Node(self, depth - 1, 2 * value + side) for side in (0, 1) if depth]

    def checksum(self):
        below = sum(weight * node.checksum() for weight, node in enumerate(self.children, 17))
        return (below + int(self.label)) % 2**32


while True:
    print(Node(None, 8, 1).checksum(), flush=True)
