"""The intermediate representation: expressions, the plan of a network, and the operations of one step."""
