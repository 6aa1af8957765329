-- What a unique key knows of its sends. It is the field `sends` of the key's state, and has a constant size.
--
-- The store numbers each send before its message is enqueued, so a number does not prove that a message exists.
--   era          the first number that this record gave. A record that was lost or swept starts a new era
--   last         the latest number, and `last_due`, when its message is due
--   prompt       the latest number of a send with no delay, and `quiet_from`, when that was
--   burst_from   when the sends began that have had neither a quiet period nor a run
--   open         how many of this era's messages have not ended, as far as is known
--   all_due      when the last of them is due
--   started      when the last run began
--   run          until it has ended for good: its message's `id`, its `token`, and the `era` of its send.
--                Between attempts it has `back_by`, or `waiter`: the id under which it waits
--   pending      see collapsing.lua, as is `newest`
local request = require('request')
local states = require('states')

local now = request.now
local sends = {}

-- A message that has not turned up after so long was probably flushed. If it does come, it runs.
local REMEMBERED = 86400000

function sends.edit(key)
  local state = states.edit(key)
  state.sends = state.sends or {open = 0}
  return state.sends
end

-- Every change ends with this, which says how long the record is of use.
function sends.keep(key)
  local state, record = states.of(key), sends.edit(key)
  local ends = record.open > 0 and math.max(record.all_due, now) + REMEMBERED or now + request.lease
  ends = math.max(ends, record.run and record.run.back_by or 0)
  if ends < (record.kept or 0) then states.shorten(key) end
  state.remembered, record.kept = ends, ends
end

-- Counts messages of that era as ended.
function sends.close(record, era, count)
  if era and era == record.era then record.open = math.max(record.open - count, 0) end
end

return sends
