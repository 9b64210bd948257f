"""From the ranks' records of their collectives to what is wrong with them."""
