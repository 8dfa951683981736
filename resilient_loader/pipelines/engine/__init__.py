"""Runs a lane as a tree of nodes, which give the elements and the states that grain would.

`node.py` says what a node does, and `scope.py` builds the tree. Each stage's row in
`plan/table.py` names its node.
"""
