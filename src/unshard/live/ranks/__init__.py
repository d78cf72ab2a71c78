"""How the ranks of a job meet, exchange results and reach each other's memory."""
