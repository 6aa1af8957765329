-- The end of a taken waiter that has been dealt with.
local waiters = require('waiters')

local acknowledging = {}

function acknowledging.acknowledge(done)
  -- The waiter may be back in line because its lease lapsed, or gone with the store's data.
  local waiter = waiters.find(done)
  if waiter and done.unused and waiter.lease and waiter.lease.token == done.token then
    require('grants').undo(waiter)
  end
  if waiter then waiters.remove(waiter) end
  if done.copied then require('copies').spend(done.origin, waiter and waiter.keeper) end
end

return acknowledging
