"""How each workload is costed. `Workload.cost` names a module here, whose `cost(setting, layouts)` gives its Costs."""
