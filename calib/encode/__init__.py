"""From weights, a plan and Hessians to each weight's integers and scales. Nothing here edits a graph."""
