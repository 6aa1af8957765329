-- A screen looks at a message before its claims do, each time that it asks to start. It is a module with:
--   screen(screening, arrival, is_taken)  nothing to let it pass; 'collapsed'; 'requeue'; or 'sleep' and until when
--   on_wait(screening, waiter)            the message has become a waiter
--   on_start(screening, arrival, token)   its claims have been taken
--   on_finish(claim, ending)              a claim whose `screen` names it has been freed
local request = require('request')

local screens = {}

function screens.of(kind)
  if kind == 'unique' then return require('collapsing') end
end

-- Calls that function for each of the request's screenings, up to the first that answers.
function screens.call(name, ...)
  for _, screening in ipairs(request.input.screenings or {}) do
    local verdict, wake_at = screens.of(screening.kind)[name](screening, ...)
    if verdict then return verdict, screening.key, wake_at end
  end
end

-- A message always waits for a key that screens it, whatever its other guards' policies are.
function screens.has(key)
  for _, screening in ipairs(request.input.screenings or {}) do
    if screening.key == key then return true end
  end
end

return screens
