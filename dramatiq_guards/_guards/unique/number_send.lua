-- Numbers a send of a unique key, before its message is enqueued. See NumberSend in __init__.py.
local holders = require('holders')
local ranks = require('ranks')
local request = require('request')
local sends = require('sends')
local states = require('states')

local input, now = request.input, request.now

-- Each sign of a run ends by itself, so one that was killed or flushed blocks nothing for good.
local function is_during_run(record)
  local run = record.run
  if not run or run.token == input.token then return false end
  if holders.find(input.key, run.token) then return true end
  if run.waits_as then return sends.retry_waiter(record) ~= nil end
  return (run.back_by or 0) > now
end

return request.once(function()
  local state = states.of(input.key)
  if state.damaged then return {}, true end
  if input.until_end and state.sends and is_during_run(state.sends) then return {during_run = true}, true end
  local record, due = sends.edit(input.key), now + input.delay
  -- With the time in it, a number is not given twice even after a failover to a replica that was behind.
  local number = math.max(record.last or 0, ranks.ticket_at(now)) + 1
  record.era, record.open = record.era or number, record.open + 1
  record.all_due = math.max(record.all_due or 0, due)
  sends.keep(input.key)
  if input.first_number then
    -- A run that has started is too early for it, even in this millisecond.
    local since = math.max(due, (record.newest and record.newest.asked or 0) + 1)
    return {send = {number = input.first_number, era = record.era, since = since, again = true}}
  end
  record.last, record.last_due = number, due
  if input.delay == 0 then
    if not record.burst_from or now >= record.quiet_from + input.debounce then record.burst_from = now end
    record.prompt, record.quiet_from = record.last, now
  end
  return {send = {number = number, era = record.era, since = input.delay == 0 and record.burst_from or due}}
end)
