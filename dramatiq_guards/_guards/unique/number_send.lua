-- Numbers a send of a unique key, before its message is enqueued.
-- Input:  key, delay, debounce, until_end: whether sends during a run are dropped,
--         token: the execution that sends, if any
-- Reply:  send, with number, era and since; or during_run; or neither, if the key's state is damaged
local holders = require('holders')
local ranks = require('ranks')
local records = require('records')
local reply = require('reply')
local request = require('request')
local sends = require('sends')
local states = require('states')

local input, now = request.input, request.now

-- Each sign of a run ends by itself, so one that was killed or flushed blocks nothing for good.
local function is_during(run)
  if not run or run.token == input.token then return false end
  if holders.find(input.key, run.token) then return true end
  if run.waiter then return records.waiters.get(run.waiter) ~= nil end
  return (run.back_by or 0) > now
end

return reply.once(function()
  local state = states.of(input.key)
  if state.damaged then return {}, true end
  if input.until_end and state.sends and is_during(state.sends.run) then return {during_run = true}, true end
  local record, due = sends.edit(input.key), now + input.delay
  -- With the time in it, a number is not given twice even after a failover to a replica that was behind.
  record.last, record.last_due = math.max(record.last or 0, ranks.ticket_at(now)) + 1, due
  record.era, record.open = record.era or record.last, record.open + 1
  record.all_due = math.max(record.all_due or 0, due)
  if input.delay == 0 then
    if not record.burst_from or now >= record.quiet_from + input.debounce then record.burst_from = now end
    record.prompt, record.quiet_from = record.last, now
  end
  sends.keep(input.key)
  return {send = {number = record.last, era = record.era, since = input.delay == 0 and record.burst_from or due}}
end)
