from lacking import caught

caught("in_conftest")
