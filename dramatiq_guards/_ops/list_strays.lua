-- One page of the messages that `list_waiters` would miss, because a record has been deleted or damaged.
-- Input:  cursor
-- Reply:  cursor, and rows: their ids
local ages = require('ages')
local records = require('records')
local reply = require('reply')
local scanning = require('scanning')

local function is_listed(waiter)
  return redis.call('HEXISTS', records.BY_ADDRESS, waiter.address) == 1
    and redis.call('ZSCORE', ages.name_of(waiter.address), ages.entry_of(waiter))
end

local cursor, ids = scanning.names_after(records.body_name(''), 200)
local rows = {}
for _, id in ipairs(ids) do
  local waiter = records.waiters.get(id)
  if not waiter or (waiter.state ~= 'taken' and not is_listed(waiter)) then rows[#rows + 1] = id end
end
return reply.with({cursor = cursor, rows = reply.list(rows)})
