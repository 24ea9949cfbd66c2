"""The policies of rsl_rl, skrl and rl_games, as Isaac Lab and mjlab train them."""
