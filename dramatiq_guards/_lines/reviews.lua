-- The sorted set `reviews:<address>` says when each subject was last reviewed. A subject is a lane or a lock's
-- line, named like its timer. A review looks only at its first waiter.
local lanes = require('lanes')
local lines = require('lines')
local records = require('records')
local request = require('request')
local timers = require('timers')

local reviews = {}

function reviews.name_of(address)
  return request.prefix .. 'reviews:' .. address
end

-- Returns whether the subject still exists, and the id of its first waiter.
function reviews.first_of(subject, address)
  local name = string.sub(subject, 2)
  if string.sub(subject, 1, 1) == timers.LANE then
    return records.lanes.get(name), redis.call('ZRANGE', lanes.members_of(name), 0, 0)[1]
  end
  -- Waiters that have just moved may stand ahead of the others as a lane.
  local entries, head = lines.front(name, address, 10), lines.heads(name)[address]
  -- If the sorted set was deleted, it lacks the head that all later waiters give way to.
  if head then table.insert(entries, 1, head) end
  for _, entry in ipairs(entries) do
    local mark, id = lines.parse(entry)
    if mark == lines.WAITER then return true, id end
  end
  return entries[1] ~= nil
end

return reviews
