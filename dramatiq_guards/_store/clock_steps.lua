-- When the store's clock has stepped back, a key would stall until the clock caught up with its state.
local request = require('request')

local now, NEVER = request.now, request.NEVER
local clock_steps = {}

local function shift(record, fields, step)
  for _, field in ipairs(fields) do
    if record[field] and record[field] < NEVER then record[field] = record[field] - step end
  end
  return record
end

-- Dates the state as if it had been saved just now.
function clock_steps.follow(state)
  local step = state.saved - now
  shift(state, {'paused', 'remembered', 'open_until'}, step)
  local function shift_lease(lease) return shift(lease, {'since', 'ends', 'cap', 'longest'}, step) end
  for _, lease in pairs(state.holders or {}) do shift_lease(lease) end
  if state.overflow then require('overflow').redate(state, shift_lease) end
  for _, counter in pairs(state.counters or {}) do
    shift(counter, {'time', 'ends'}, step)
    counter.amount, counter.logged = counter.amount + (counter.logged or 0), nil
  end
  for _, record in pairs(state.observed or {}) do shift(record, {'started', 'ends'}, step) end
  state.swept = nil
end

return clock_steps
