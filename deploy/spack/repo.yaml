repo:
  namespace: allfold
