-- Some waiters, as operators list them. It reads no message.
-- Input:  ids
-- Reply:  rows, one for each that still waits (see Listed in operator_replies.py)
local listing = require('listing')
local records = require('records')
local reply = require('reply')
local request = require('request')

local rows = {}
for _, id in ipairs(request.input.ids) do
  local waiter = records.waiters.get(id)
  if waiter and waiter.state ~= 'taken' then rows[#rows + 1] = listing.row_of(waiter) end
end
return reply.with({rows = reply.list(rows)})
