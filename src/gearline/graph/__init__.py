"""The typed graph: values, nodes, subgraphs and symbolic dims."""
