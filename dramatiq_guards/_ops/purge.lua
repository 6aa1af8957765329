-- Deletes waiters for good, unless a thread has taken them.
-- Input:  ids
-- Reply:  ids: those that were deleted
local copies = require('copies')
local records = require('records')
local reply = require('reply')
local request = require('request')
local waiters = require('waiters')

return reply.once(function()
  local purged = {}
  for _, id in ipairs(request.input.ids) do
    local waiter = records.waiters.get(id)
    if not waiter then
      if redis.call('UNLINK', records.body_name(id)) == 1 then purged[#purged + 1] = id end
    elseif waiter.state ~= 'taken' then
      waiters.remove(waiter)
      if waiter.copied then copies.spend(waiter.origin, waiter.keeper) end
      purged[#purged + 1] = id
    end
  end
  return {ids = reply.list(purged)}
end)
