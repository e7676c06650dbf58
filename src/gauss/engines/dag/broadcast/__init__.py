"""Dynamic DAG-structured Byzantine Broadcast: Algorithms 1 to 7. It knows no waves, coin or leaders.

"Algorithm" and "line" refer to "Seamless Reconfiguration for DAG BFT" by Hu, Jehl, Franke-Bergmann, Li and Berger.
"""
