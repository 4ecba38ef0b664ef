"""``processes=``: a run in processes of its own, followed through its folder."""
